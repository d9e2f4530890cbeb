kernel void increment(global uchar *data) { data[get_global_id(0)]++; }
