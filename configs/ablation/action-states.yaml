# Table 5: no queries; the heads read the state that chooses the action.
model:
  init_args:
    scaffold:
      source: action
