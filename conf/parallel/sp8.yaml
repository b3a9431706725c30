sp_degree: 8
shard_weights: false
