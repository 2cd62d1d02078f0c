# RML on BDGP with the paper's values: 2,500 rows; views of 1750 and 79 columns.
method:
  name: rml
  preset: paper
  n_clusters: 5
  p: 0.25
  r: 0.25
  scaling: range
data:
  path: data/BDGP.mat
train:
  steps: 1000
