# The library's exports, which C++ cannot express. The build appends an `export` line for each
# function of cuda.h, and then `finish`.

	.section .note.GNU-stack, "", @progbits

# What dlsym finds depends on who calls it, so the real one is reached by a jump.
	.text
	.globl dlsym
	.type dlsym, @function
dlsym:
	.cfi_startproc
	endbr64
	sub $24, %rsp
	.cfi_adjust_cfa_offset 24
	mov %rdi, 8(%rsp)
	mov %rsi, 16(%rsp)
	mov %rsp, %rdx
	call CkptFindSymbol
	mov (%rsp), %rdx
	mov 8(%rsp), %rdi
	mov 16(%rsp), %rsi
	add $24, %rsp
	.cfi_adjust_cfa_offset -24
	test %rax, %rax
	jz 1f
	jmp *%rax
1:	mov %rdx, %rax
	ret
	.cfi_endproc
	.size dlsym, . - dlsym

# Entries are 32 bytes apart. Each passes its number on in a register that no function uses.
	.set number, 0
	.macro entry
	endbr64
	mov $number, %eax
	movd %eax, %xmm3
	jmp CkptForward
	.balign 32
	.set number, number + 1
	.endm

	.macro export name
	.section .rodata
.Lname_\name:
	.asciz "\name"
	.section .data.rel.ro, "aw"
	.quad .Lname_\name
	.text
	.globl \name
	.type \name, @function
	.size \name, 32
\name:
	entry
	.endm

	.macro finish
	.section .rodata
	.balign 8
	.globl kCkptExportCount
	.hidden kCkptExportCount
kCkptExportCount:
	.quad number
	.text
	.rept 4096 - number
	entry
	.endr
	.endm

	.section .data.rel.ro, "aw"
	.balign 8
	.globl kCkptExportNames
	.hidden kCkptExportNames
kCkptExportNames:

	.text
	.balign 32
	.globl kCkptEntries
	.hidden kCkptEntries
kCkptEntries:
