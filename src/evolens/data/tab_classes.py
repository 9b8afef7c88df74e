"""The nine classes of battery-tab frames."""

# directory name: (Chinese name, English name)
TAB_CLASSES = {
    "daguang": ("打光不均", "uneven lighting"),
    "doudong": ("抖动", "shake"),
    "guoan": ("过暗", "too dark"),
    "guobao": ("过曝", "overexposed"),
    "mohu": ("模糊", "blurred"),
    "weibuguoda": ("尾部过大", "tail too long"),
    "zangwu": ("棱镜脏污", "dirty prism"),
    "zhengchang": ("正常", "normal"),
    "zuochao": ("左超视野", "out of view, left"),
}
