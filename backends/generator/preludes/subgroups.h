#ifdef cl_khr_subgroups
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#endif
#define SUBGROUP ((int)get_max_sub_group_size())
#ifdef cl_intel_subgroups
#define subgroup_xor(value, mask) intel_sub_group_shuffle_xor(value, (uint)(mask))
#else
#define subgroup_xor(value, mask) sub_group_shuffle_xor(value, (uint)(mask))
#endif
