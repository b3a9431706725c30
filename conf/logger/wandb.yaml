wandb: true
