sp_degree: 2
shard_weights: false
