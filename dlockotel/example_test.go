package dlockotel_test

import (
	"context"
	"fmt"
	"log"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/dlockotel"
)

func ExampleObserve() {
	ctx := context.Background()

	// With no providers in the options, it uses the global ones.
	client, err := dlock.Open(ctx, "mem://", dlockotel.Observe(dlockotel.Options{}))
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close() // delivers the last events

	// This records a dlock.wait span and a dlock.hold span.
	fmt.Println(dlock.Do(ctx, client.Mutex("report"), func(context.Context, *dlock.Lease) error { return nil }))
	// Output: <nil>
}
