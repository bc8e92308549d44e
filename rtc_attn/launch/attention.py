"""Which kernels serve an attention problem."""

from rtc_attn.launch.decode import launch_decode

launch_attention = launch_decode
