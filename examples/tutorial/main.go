// Tutorial adds 10 to an account in Redis, under a lock. It waits for Enter
// between its read and its write, so that you can kill or freeze it there.
// docs/tutorial.md has the steps.
package main

import (
	"bufio"
	"context"
	_ "embed"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/dlock/dlock"
	_ "github.com/dlock/dlock/backend/redis"
)

var (
	addr  = flag.String("redis", "127.0.0.1:6379", "the address of Redis")
	ttl   = flag.Duration("ttl", 5*time.Second, "how long a dead holder keeps the lock")
	fence = flag.Bool("fence", false, "have the account check the token")

	//go:embed fence.lua
	fenceLua string
)

func main() {
	log.SetFlags(0)
	if flag.Parse(); flag.NArg() != 1 {
		log.Fatal("usage: tutorial [-redis HOST:PORT] [-ttl DURATION] [-fence] ACCOUNT")
	}
	if err := run(context.Background(), "account:"+flag.Arg(0)); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, name string) error {
	db := redis.NewClient(&redis.Options{Addr: *addr})
	defer db.Close()

	client, err := dlock.Open(ctx, fmt.Sprintf("redis://%s?ttl=%v", *addr, *ttl))
	if err != nil {
		return err
	}
	defer client.Close()

	fmt.Println("waiting for", name)
	return dlock.Do(ctx, client.Mutex(name), func(ctx context.Context, lease *dlock.Lease) error {
		fmt.Println("holding, with token", lease.Token())
		return deposit(ctx, account{db, name, lease.Token()})
	})
}

func deposit(ctx context.Context, a account) error {
	balance, err := a.do(ctx, "HGET", "balance").Int()
	if err != nil && !errors.Is(err, redis.Nil) { // a new account has 0
		return err
	}
	fmt.Printf("read %d; press Enter to add 10\n", balance)

	// From here on, act like a write that is already on its way: nothing calls it back.
	ctx = context.WithoutCancel(ctx)
	bufio.NewScanner(os.Stdin).Scan()
	if err := a.do(ctx, "HSET", "balance", balance+10).Err(); err != nil {
		return err
	}
	fmt.Println("wrote", balance+10)
	return nil
}

// An account is a Redis hash, as one holder of its lock uses it.
type account struct {
	db    *redis.Client
	key   string
	token int64
}

func (a account) do(ctx context.Context, command string, args ...any) *redis.Cmd {
	if *fence {
		return a.db.Eval(ctx, fenceLua, []string{a.key}, append([]any{a.token, command}, args...)...)
	}
	return a.db.Do(ctx, append([]any{command, a.key}, args...)...)
}
