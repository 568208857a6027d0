title: "Questions about videos (VEME, Table 2)"
rows: [untrained, veme]
columns: [questions]
benchmarks:
  questions:
    metrics:
      - object_counting
      - object_abs_distance
      - object_size_estimation
      - room_size_estimation
      - object_rel_distance
      - object_rel_direction
      - route_planning
      - obj_appearance_order
      - overall
