# RML+UCCH on MIRFLICKR-25K with the published values: 20,015 rows; views of 4096 and 1386 columns.
# Run on generated data of this shape only; no accuracy is claimed.
method:
  name: ucch
  preset: paper
  bits: 32
  alpha: 0.7
  shift: 0.1
data:
  path: data/mirflickr  # a folder with one file per view, and one of multi-hot labels
  views: [image, text]
  labels: labels
  holdout: 0.099925  # 2,000 queries
