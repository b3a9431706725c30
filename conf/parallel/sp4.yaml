sp_degree: 4
shard_weights: false
