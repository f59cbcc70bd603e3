import os

# Keeps `load` in float32 on a processor that has bfloat16, in child processes too, since tests compare to 1e-5.
os.environ["ATEN_CPU_CAPABILITY"] = "avx2"
