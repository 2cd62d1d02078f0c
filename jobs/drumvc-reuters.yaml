# DRUMVC on Reuters, half aligned: 18,758 rows; views of 10 and 10 columns.
# Run on generated data of this shape only; no accuracy is claimed.
# For the incomplete protocol add simulate.aligned=1 simulate.complete=0.5.
method:
  name: drumvc
data:
  path: data/Reuters.mat
  views: [0, 1]
simulate:
  aligned: 0.5
