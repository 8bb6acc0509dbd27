NOPAD_KERNEL(Nms<float, float>)
NOPAD_KERNEL(Nms<float, double>)
NOPAD_KERNEL(Nms<double, float>)
NOPAD_KERNEL(Nms<double, double>)
