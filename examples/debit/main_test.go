package main

func Example() {
	main()
	// Output:
	// the first worker sees 100 and freezes
	// the second worker debits 100
	// the first wakes up, and its debit of 30 is refused: true
	// the balance is 0
}
