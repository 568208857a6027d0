title: "Components, in navigation (VEME, Table 3)"
rows: [veme, veme-no-spatial, veme-no-episodic, veme-no-grounding, veme-no-trajectory]
