# RML on WebKB with the paper's values: 1,051 rows; views of 2949 and 334 columns.
method:
  name: rml
  preset: paper
  n_clusters: 2
  p: 0.75
  r: 0.75
data:
  path: data/WebKB.mat
train:
  steps: 400
