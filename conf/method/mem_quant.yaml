# 16-bit rows throughout, with fp32 arithmetic.
name: mem_quant
