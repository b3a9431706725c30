name: training
