# A table: two methods beside k-means, on whole data and with half of the rows lacking a view, over three seeds.
# For your own data sets, add 'space.data.path=[FILE, FILE]'.
seeds: 3
space:
  data.path: ["builtin:digits"]
  simulate.complete: [1, 0.5]
  method.name: [rml, drumvc]
