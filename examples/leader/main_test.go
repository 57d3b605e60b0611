package main

func Example() {
	main()
	// Output:
	// a replica leads
	//   sent batch 1
	//   sent batch 2
	// it steps down
	// a replica leads
	//   sent batch 1
	//   sent batch 2
	// it steps down
}
