# fp32 rows, with loss-scaled 16-bit arithmetic.
name: mpt
