# Replicated rows, merged by their owners after each fold.
mode: gasgd
