name: grpo
beta: 0.0
