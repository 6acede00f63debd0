# 16-bit rows, until the whole model switches to fp32 at once.
name: switching
