# Everything in fp32.
name: fp32
