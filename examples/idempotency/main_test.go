package main

func Example() {
	main()
	// Output:
	// 201 receipt 1
	// 201 receipt 1
	// 201 receipt 1
	// 422 {"title":"Unprocessable Entity","status":422,"detail":"This Idempotency-Key was used for another request."}
	// charges: 1
}
