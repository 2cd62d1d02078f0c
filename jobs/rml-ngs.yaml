# RML on NGs with the paper's values: 500 rows; views of 2000, 2000 and 2000 columns.
method:
  name: rml
  preset: paper
  n_clusters: 5
  p: 0.5
  r: 0.5
data:
  path: data/NGs.mat
train:
  steps: 400
