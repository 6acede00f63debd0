# fp32 rows, with fixed-point arithmetic that climbs a ladder of widths.
name: muppet
