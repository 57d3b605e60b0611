// Stampede shows many requests missing a cache at once, and only one of them
// going to the database. Set DLOCK_URL to run it on a real server.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dlock/dlock"
	_ "github.com/dlock/dlock/backend/all"
	"github.com/dlock/dlock/once"
)

func main() {
	client, err := dlock.Open(context.Background(), cmp.Or(os.Getenv("DLOCK_URL"), "mem://"))
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	var queries atomic.Int64
	query := func(ctx context.Context, _ once.Attempt) ([]byte, error) {
		queries.Add(1)
		time.Sleep(100 * time.Millisecond)
		return []byte("the home page"), ctx.Err()
	}
	var requests sync.WaitGroup
	for range 50 {
		requests.Go(func() {
			if _, err := cached(context.Background(), client, "page:home", query); err != nil {
				log.Print(err)
			}
		})
	}
	requests.Wait()
	fmt.Println("requests: 50, database queries:", queries.Load())
}

// cached uses the record as the cache, so a hit is one read and takes no lock.
func cached(ctx context.Context, c *dlock.Client, key string, query func(context.Context, once.Attempt) ([]byte, error)) ([]byte, error) {
	result, err := once.Do(ctx, c, key, query, once.Keep(10*time.Second))
	switch {
	case errors.Is(err, once.ErrNotRecorded): // the value is good, though it was not kept
		return result.Value, nil
	case errors.Is(err, dlock.ErrUnavailable): // a cache only saves work, so go on without it
		return query(ctx, once.Attempt{})
	}
	return result.Value, err
}
