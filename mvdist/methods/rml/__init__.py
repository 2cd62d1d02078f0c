"""RML: attention fusion of views, trained to agree under perturbations; its classifier and its regulariser."""
