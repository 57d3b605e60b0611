package main

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/dlock/dlock/dlocktest"
	"github.com/dlock/dlock/once"
)

func Example() {
	main()
	// Output: requests: 50, database queries: 1
}

func TestAnOutageCostsOnlyQueries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := dlocktest.New(t)
		client, queries := store.Client(), 0
		defer store.Up()
		for call := range 2 { // the store fails during the first, and before the second
			page, err := cached(t.Context(), client, "home", func(context.Context, once.Attempt) ([]byte, error) {
				queries++
				store.Down()
				return []byte("page"), nil
			})
			if string(page) != "page" || err != nil || queries != call+1 {
				t.Fatalf("call %d returned %q and %v after %d queries", call, page, err, queries)
			}
		}
	})
}
