# Our extension: the prediction starts from the token's embedding, so the loss does not jump at the switch.
pause_from_token = True
