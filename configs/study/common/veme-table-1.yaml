title: "Navigation (VEME, Table 1)"
