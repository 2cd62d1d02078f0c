# RML on scikit-learn's digits, left and right halves. It needs no download.
method:
  name: rml
data:
  path: builtin:digits
