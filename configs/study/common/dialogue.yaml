title: "Window, actions a turn and history pooling"
rows: [window-8, window-16, window-32, four-actions, pooled-history]
