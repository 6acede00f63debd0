# fp32 rows, with fixed-point arithmetic of 8 or 16 bits, chosen lane by lane.
name: afp
