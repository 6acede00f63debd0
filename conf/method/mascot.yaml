# 16-bit rows; a group that stops learning is promoted to fp32.
name: mascot
