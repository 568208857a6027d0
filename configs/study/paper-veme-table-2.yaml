extends: [common/paper.yaml, common/veme-table-2.yaml]
published:
  source: >-
    Table 2 of the VEME paper. VEME's average of 49.3 does not follow from its own eight columns in Table 2, whose
    mean is 46.6.
  rows:
    - label: Qwen2.5-VL-7B
      questions:
        object_counting: 40.9
        object_abs_distance: 14.8
        object_size_estimation: 43.4
        room_size_estimation: 10.7
        object_rel_distance: 38.6
        object_rel_direction: 38.5
        route_planning: 33.0
        obj_appearance_order: 29.8
        overall: 33.0
    - label: VEME
      questions:
        object_counting: 65.4
        object_abs_distance: 34.6
        object_size_estimation: 64.1
        room_size_estimation: 45.3
        object_rel_distance: 44.5
        object_rel_direction: 42.3
        route_planning: 30.9
        obj_appearance_order: 45.8
        overall: 49.3
