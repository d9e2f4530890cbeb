kernel void increment(global int *data, ulong bytes) { data[get_global_id(0)]++; }

kernel void increment_and_return(global int *data, ulong bytes, global int *first) {
  int value = ++data[get_global_id(0)];
  if (get_global_id(0) == 0) *first = value;
}
