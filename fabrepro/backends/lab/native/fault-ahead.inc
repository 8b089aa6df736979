	/* The lab's build adds this to segv() in arch/um/kernel/trap.c.
	 *
	 * A page fault costs User-Mode Linux three trips through the host. So a fault in a program's private,
	 * writable memory also prepares the pages around it, which halves the faults as a program starts.
	 */
	if (is_user && SEGV_IS_FIXABLE(&fi)) {
		const unsigned long window = 8 * PAGE_SIZE;
		unsigned long from = 0, to = 0;
		struct vm_area_struct *vma;

		mmap_read_lock(current->mm);
		vma = find_vma(current->mm, address);
		if (vma && vma->vm_start <= address && (vma->vm_flags & (VM_WRITE | VM_SHARED)) == VM_WRITE) {
			from = max(vma->vm_start, round_down(address, window));
			to = min(vma->vm_end, round_down(address, window) + window);
		}
		mmap_read_unlock(current->mm);
		for (; from < to; from += PAGE_SIZE)
			handle_page_fault(from, ip, 1, 1, &si_code);
	}

