// bcryptprimitives.dll, which wheels written in Rust need for random numbers and wine 8 lacks.
unsigned char SystemFunction036(void *buffer, unsigned bytes);

int DllMainCRTStartup(void *library, unsigned reason, void *reserved) { return 1; }
__declspec(dllexport) int ProcessPrng(void *buffer, unsigned long long bytes) { return SystemFunction036(buffer, bytes); }
