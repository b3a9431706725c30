name: amp_fp16
