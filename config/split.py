# Our extension, split depth: the lower blocks update the state and the upper ones the prediction, at no extra FLOPs.
# Put it after a size, and set state_layers to half of that size's n_layer. This is half of the default four.
pause_start = 0.0
state_layers = 2
