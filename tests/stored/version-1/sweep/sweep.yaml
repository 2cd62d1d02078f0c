job: {data: {path: shards}, tracking: {enabled: false}}
trials: 2
parallel: 1
space: {method.p: {low: 0, high: 1}, simulate.complete: [1, 0.5]}
