/* Makes one chosen call fail, among the allocations, thread starts and calls of fake_cuda.h. */
#ifndef NIB_TEST_FAULTS_H
#define NIB_TEST_FAULTS_H

#include <stdbool.h>
#include <stddef.h>

typedef enum fault { FAULT_NONE, FAULT_HOST, FAULT_CUDA } fault;

/* Counting from 0, and from now. */
void fault_arm(int call);

/* What failed, if anything did. */
fault fault_disarm(void);

/* Counts a call. */
bool fault_strikes(fault kind);

long host_allocations_of_this_thread(void);

#endif
