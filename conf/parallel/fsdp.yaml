sp_degree: 1
shard_weights: true
