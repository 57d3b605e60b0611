package election_test

import (
	"context"
	"fmt"
	"log"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/election"
)

func ExampleRun() {
	ctx := context.Background()
	client, err := dlock.Open(ctx, "mem://")
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	err = election.Run(ctx, client, "outbox", "a.example:80", func(ctx context.Context, _ election.Term) error {
		term, err := election.Leader(ctx, client, "outbox") // as any process could
		fmt.Println("the leader is", term.Value)
		return err // to return is to resign
	})
	if err == nil {
		_, err = election.Leader(ctx, client, "outbox")
	}
	fmt.Println(err)
	// Output:
	// the leader is a.example:80
	// election: no leader
}
