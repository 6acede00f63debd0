# The groups with the most ratings start in fp32, as far as the budget goes. Nothing is tested.
name: mascot
rule: busiest
headroom: 1.24
