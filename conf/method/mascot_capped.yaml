# MASCOT in the bytes that `busiest` has.
name: mascot
headroom: 1.24
