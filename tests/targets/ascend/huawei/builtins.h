// What Huawei's generator takes from bisheng, and ours does not.

inline uint64_t get_imm(uint64_t value) { return value; }

template <class From>
void copy_data_align64(uint8_t* to, From* from, uint32_t bytes) {
  for (uint32_t i = 0; i < bytes; ++i) to[i] = from[i];
}
