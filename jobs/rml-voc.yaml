# RML on VOC with the paper's values: 5,649 rows; views of 512 and 399 columns.
# Run on generated data of this shape only; no accuracy is claimed.
method:
  name: rml
  preset: paper
  n_clusters: 20
  p: 0.25
  r: 0.25
data:
  path: data/VOC.mat
train:
  steps: 500
