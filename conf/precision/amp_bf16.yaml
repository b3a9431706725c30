name: amp_bf16
